import sys

from benchmarks.scoreboard.running import main

sys.exit(main())
