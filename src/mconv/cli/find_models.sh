# Usage: sh find_models.sh SRC OUT [TRUST_SOURCE]
#
# Lists for rules.mk what is below SRC, as KIND/PATH with ? for each space:
#   model       a model                      other       an XML file that is no model
#   twin        one of two with one stem     odd         a name that make cannot take
#   unreadable  a broken link or the like    capitals    a suffix that the rules do not match
#   tree        SRC or OUT, if make cannot take its name
#   same        SRC is OUT                   suffix      that of a format which mconv reads
#   untrusted   a file that may hold code

export LC_ALL=C
export TRUST_SOURCE="$3"
registry=$(dirname -- "$0")/../converters/registry.py
pattern='s/.*[ (]\(other_\|shared_\)\{0,1\}suffix="\.\([a-z0-9]*\)".*/\2/p'
suffixes=$(sed -n "$pattern" "$registry")
source_only=$(sed -n "/ = Format(/,/^)/$pattern" "$registry" | tr '\n' ' ')
for tree in "$1" "$2"; do
    case $tree in
    *[[:space:]%:\;\|\*\?\[\\]*) printf 'tree/%s' "$tree" | tr '[:space:]' '?' && exit ;;
    esac
done
printf 'suffix/.%s\n' $suffixes
[ -d "$1" ] || exit 0
[ "$1" -ef "$2" ] && echo same/. && exit

case $2 in
/*) out=$2 ;;
*) out=$PWD/$2 ;;
esac
CDPATH='' cd -- "$1" || exit

# Hidden names are left out, as are OUT and links to a folder above. find reports any other loop, and goes on.
set -- -name '.?*'
[ -d "$out" ] && set -- "$@" -o -samefile "$out"
above=.
until [ "$above" -ef / ] || [ ! -x "$above/.." ]; do
    above=$above/..
    set -- "$@" -o -samefile "$above"
done

set -- \( "$@" \) -prune -o ! -type d \( -name ''
for suffix in $suffixes; do
    set -- "$@" -o -iname "*.$suffix" ! -name "*.failed.$suffix"
done

find -L . "$@" \) -exec awk '
    # Whether its first element is another than that of a model, or of a web page that was saved in its place.
    function is_other_xml(path,    start, line) {
        while (length(start) < 4096 && (getline line < path) > 0) start = start " " tolower(line)
        close(path)
        gsub(/<!--([^-]|-[^-])*-->|<[?!][^>]*>|\357\273\277/, "", start)
        return start ~ /^[ \t\r]*<[a-z_]/ && start !~ /<(net|html)([^a-z0-9_]|$)/
    }
    function is_readable(path,    line, status) {
        status = getline line < path
        close(path)
        return status >= 0
    }
    function kind_of(path) {
        if (tolower(path) ~ /json$/ && !is_readable(substr(path, 1, length(path) - 4) "pdiparams")) return "none"
        if (tolower(path) ~ /\.pt2?$/ && ENVIRON["TRUST_SOURCE"] == "") return "untrusted"
        if (!is_readable(path)) return "unreadable"
        if (tolower(path) ~ /xml$/ && is_other_xml(path)) return "other"
        if (path !~ /\.[a-z0-9]+$/) return "capitals"
        return path ~ /[\001-\037;|*?[\\]/ ? "odd" : "model"
    }
    BEGIN {
        for (at = 1; at < ARGC; at++) {
            name = substr(ARGV[at], 3)
            gsub(/[\001- ]/, "?", name)
            print kind_of(ARGV[at]) "/" name
        }
    }' {} + | awk -v source_only=" $source_only" '
    /^none/ { next }
    { print }
    # A model in a format that mconv also writes goes before the file that it was exported from.
    sub(/^model/, "twin") {
        stem = $0
        sub(/\.[a-z0-9]*$/, "", stem)
        is_late = index(source_only, " " substr($0, length(stem) + 2) " ") > 0
        if (!is_late) is_early[stem] = 1
        count[stem, is_late]++
        lines[stem, is_late] = lines[stem, is_late] $0 "\n"
        stems[stem] = 1
    }
    END { for (stem in stems) if (count[stem, !is_early[stem]] > 1) printf "%s", lines[stem, !is_early[stem]] }'
