"""Where every worker of hcrt's own begins. Importing this is what makes a fork server warm."""

import faulthandler

from hcrt.worker import census, functions, link, scripts


def work(script: list[str]) -> None:
    """Run a script as `python` would with these arguments or, given none, batches of functions."""
    faulthandler.enable()
    node = link.current = link.Link()
    census.take_on_import()
    if script:
        scripts.run(node, script)
    else:
        functions.Worker(node).serve()
