"""The search page as a Hugging Face Space runs it: `python app.py`, with settings from the environment.

README.md, beside this file, lists them.
"""

import logging
import os
import sys
from typing import Any

import mmretrieval
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.web import DEFAULT_HOST, DEFAULT_PORT, PASSWORD_VARIABLE


def main() -> None:
    setting = os.environ.get
    access: dict[str, Any] = {
        "host": setting("GRADIO_SERVER_NAME") or DEFAULT_HOST,
        "port": int(setting("GRADIO_SERVER_PORT") or DEFAULT_PORT),
        "password": setting(PASSWORD_VARIABLE),
        "public": setting("MMRETRIEVAL_PUBLIC", setting("SPACE_HOST", "")).replace(",", " ").split(),
    }
    if index := setting("MMRETRIEVAL_INDEX"):
        mmretrieval.serve(index, **access)
    else:
        model = setting("MMRETRIEVAL_MODEL") or DEFAULT_MODEL
        mmretrieval.demo(setting("MMRETRIEVAL_PICTURES") or None, model=model, browser=False, **access)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmretrieval").setLevel(logging.INFO)
    try:
        main()
    except mmretrieval.UserError as error:
        sys.exit(f"Error: {error}")
