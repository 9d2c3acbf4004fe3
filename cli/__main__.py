"""python -m intentcage.cli"""

from intentcage.cli.main import main

main()
