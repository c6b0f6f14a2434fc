"""python -m demur.apps.deploy --input STUDY --output OUT --model BUNDLE_FOLDER"""

import sys
from importlib.util import find_spec
from pathlib import Path

from demur.system.console import errors_in_one_line
from demur.system.errors import DemurError


def main(models: Path = Path("models")) -> None:
    """Run the app on the command line's arguments. `models` is where to look if they name no model."""
    with errors_in_one_line():
        if not find_spec("holoscan"):
            raise DemurError(
                f"{sys.executable} lacks the MONAI Deploy App SDK; use the Python that `make deploy` sets up, or "
                "install a packaged app's requirements.txt"
            )
        import torch  # noqa: F401  Holoscan needs the CUDA runtime library even on a CPU, and this loads it

        from demur.apps.deploy.application import run_application

        run_application(sys.argv, models)


if __name__ == "__main__":
    main()
