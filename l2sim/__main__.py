from l2sim.cli.main import main

main()
