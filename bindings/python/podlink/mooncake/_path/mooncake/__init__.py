"""Stands before Mooncake's package, under `python -m podlink.mooncake`.

Only `engine` is replaced. The other modules are Mooncake's own, if it is installed.
"""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
