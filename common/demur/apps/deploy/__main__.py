"""python -m demur.apps.deploy --input STUDY --output OUT --model BUNDLE_FOLDER"""

import sys
from importlib.util import find_spec
from pathlib import Path

from demur.console import say
from demur.errors import DemurError, explain


def main(models: Path = Path("models")) -> None:
    """Run the app on the command line's arguments. `models` is where to look if they name no model."""
    try:
        if not find_spec("holoscan"):
            raise DemurError(
                f"{sys.executable} lacks the MONAI Deploy App SDK; use the Python that `make deploy` sets up, or "
                "install a packaged app's requirements.txt"
            )
        import torch  # noqa: F401  Holoscan needs the CUDA runtime library even on a CPU, and this loads it

        from demur.apps.deploy.application import run_application

        run_application(sys.argv, models)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        say(f"error: {message}")
        sys.exit(2)


if __name__ == "__main__":
    main()
