import re

from support.daemon import ROOT


def shell_block(page, holding):
    """The one `sh` block of a page that holds these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if holding in block)
    return block
