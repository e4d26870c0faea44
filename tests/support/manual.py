import re

from support.daemon import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def block(page, language, holding):
    """The one block of a page that holds these words."""
    (found,) = (own for own in blocks(page, language) if holding in own)
    return found


def shell_block(page, holding):
    return block(page, "sh", holding)
