"""Score a model: `python eval.py --checkpoint RUN --data CORPUS`. The same as `minasr eval`.

Decoding starts in minasr/scoring/evaluation.py, and errors are counted in minasr/core/wer.py.
"""

import sys

from minasr.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
