from trisafed.cli.main import main

main()
