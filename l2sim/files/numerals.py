"""Numbers as spreadsheets write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import re

_SPACES = "[ '\u2019\u00a0\u202f]"


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:(?:[{grouping}]|{_SPACES})\d{{3}})+"
    return re.compile(rf"([-+]?(?:{whole}))(?:[{mark}](\d+))?([eE][-+]?\d+)?", re.ASCII)


_BY_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # from what a Chinese keyboard types


def readings(text: str) -> dict[str, str]:
    """`text` as a plain number, for each decimal mark under which it is one."""
    found, text = {}, text.translate(_NARROW)
    for mark, pattern in _BY_MARK.items():
        if (match := pattern.fullmatch(text)) and (match[1].strip("+-") or match[2]):
            whole, fraction, exponent = match.groups("")
            if exponent and re.search(r"[^-+\d]", whole):
                continue  # Nobody groups the digits of 4.096E+03.
            found[mark] = re.sub(r"[^-+\d]", "", whole) + f".{fraction}" * bool(fraction) + exponent
    return found
