"""Serves the search page to this machine: MMRETRIEVAL_INDEX=photos.index python apps/app.py"""

import logging
import os
import sys

import mmretrieval

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmretrieval").setLevel(logging.INFO)
    index = os.environ.get("MMRETRIEVAL_INDEX") or sys.exit("Error: Set MMRETRIEVAL_INDEX to an index's folder.")
    try:
        mmretrieval.serve(index, port=int(os.environ.get("GRADIO_SERVER_PORT", 7860)))
    except mmretrieval.UserError as error:
        sys.exit(f"Error: {error}")
