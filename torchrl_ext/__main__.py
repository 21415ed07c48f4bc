import sys

from torchrl_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
