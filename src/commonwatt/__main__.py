from commonwatt.cli import main

main()
