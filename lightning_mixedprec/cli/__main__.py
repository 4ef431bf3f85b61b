import sys

from lightning_mixedprec.cli import main

sys.exit(main())
