"""How two similar texts differ, in one line."""

from difflib import SequenceMatcher

from torch_dedup.printing import printable

_WIDTH = 200
_CONTEXT_WORDS = 3
_CHANGE_WIDTH = 40
_COMPARED_WORDS = 2000  # From the first difference on. The comparison takes quadratic time.


def differences(kept: str, dropped: str) -> str:
    """As `git diff --word-diff` spells them: [-only in the kept-] and {+only in the dropped+}."""
    old, new = kept.split(), dropped.split()
    if old == new:
        return "(only white space differs)" if kept != dropped else "(the same text, as far as it was compared)"
    same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, same - _CONTEXT_WORDS)
    old, new = old[start:][:_COMPARED_WORDS], new[start:][:_COMPARED_WORDS]
    parts: list[str] = []
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_WORDS):
        if parts or start:
            parts.append("...")
        for change, old_start, old_stop, new_start, new_stop in group:
            removed, added = _cut(" ".join(old[old_start:old_stop])), _cut(" ".join(new[new_start:new_stop]))
            parts.append(
                removed if change == "equal" else f"[-{removed}-]" * bool(removed) + f"{{+{added}+}}" * bool(added)
            )
    return _cut(printable(" ".join(parts)), _WIDTH)


def _cut(text: str, width: int = _CHANGE_WIDTH) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
