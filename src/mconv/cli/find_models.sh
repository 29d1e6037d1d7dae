# Usage: sh find_models.sh SRC OUT
#
# Lists for rules.mk what is below SRC, as KIND/PATH with ? for each space:
#   model       a model                      other       an XML file that is no model
#   twin        one of two with one stem     odd         a name that make cannot take
#   unreadable  a broken link or the like    capitals    a suffix that the rules do not match
#   tree        SRC or OUT, if make cannot take its name
#   same        SRC is OUT                   suffix      that of a format which mconv reads

export LC_ALL=C
suffixes=$(sed -n 's/.*[ (]suffix="\.\([a-z0-9]*\)".*/\1/p' "$(dirname -- "$0")/../converters/registry.py")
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
    function kind_of(path,    line, status) {
        status = getline line < path
        close(path)
        if (status < 0) return "unreadable"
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
    }' {} + | awk '
    { print }
    sub(/^model/, "twin") {
        stem = $0
        sub(/\.[a-z0-9]*$/, "", stem)
        if (stem in first) print first[stem] "\n" $0
        first[stem] = $0
    }'
