"""python -m panelglm"""

import sys

from panelglm._cli import main

if __name__ == "__main__":
    sys.exit(main())
