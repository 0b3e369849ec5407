import sys

from safelaunch.cli.main import main

sys.exit(main())
