"""A text as people save and paste it."""


def numbered(text, separator, end="\n"):
    return "".join(f"{number}{separator}{line}{end}" for number, line in enumerate(text.splitlines(), 1))


FORMS = {
    "title above": lambda text: f"models/net at main\n82 lines (82 loc) · 18.4 KB\n1\n2\n3\n{text}".encode(),
    "footer": lambda text: f"{text}\n© 2026 Example, Inc.\nTerms Privacy\n".encode(),
    "code fence": lambda text: f"```\n{text}```\n".encode(),
    "one line": lambda text: " ".join(text.split()).encode(),
    "line numbers": lambda text: numbered(text, "  ").encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "hard spaces": lambda text: text.replace(" ", "\xa0").encode(),
}


# What a file that people write themselves goes through, short of a trip through a web page.
SAVED = ["title above", "code fence", "CRLF", "CR", "blank lines", "BOM", "UTF-16", "tabs", "no final newline"]
