"""Write bundles' manifests and any missing graphs, after their model files or inference.json changed.

python scripts/models/make_graphs.py [BUNDLE...]
"""

import argparse

from demur.bundle.folder import SHIPPED, Bundle
from demur.inference.graphs import write_manifest

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", default=sorted(SHIPPED.iterdir()), help="by default, the shipped ones")
    for name in parser.parse_args().bundles:
        write_manifest(Bundle.find(name))
