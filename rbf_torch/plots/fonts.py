"""Fallback fonts for labels in scripts that the configured font lacks."""

from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def add_fallback_fonts(figure: Figure) -> None:
    """Append installed font families to each text, until they cover its characters."""
    for text in figure.findobj(Text):
        families = list(text.get_fontfamily())
        for character in sorted(set(text.get_text())):
            if character.isascii() or any(_has_glyph(family, character) for family in families):
                continue
            if fallback := _find_family(character):
                families.append(fallback)
                text.set_fontfamily(families)


@cache
def _find_family(character: str) -> str | None:
    families = sorted(font_manager.get_font_names())
    # The Last Resort font has a placeholder for every character.
    usable = (family for family in families if "lastresort" not in family.lower().replace(" ", ""))
    return next((family for family in usable if _has_glyph(family, character)), None)


def _has_glyph(family: str, character: str) -> bool:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return font_manager.get_font(path).get_char_index(ord(character)) != 0
