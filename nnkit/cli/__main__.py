import sys

from nnkit.cli.main import main

sys.exit(main())
