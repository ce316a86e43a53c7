from shepherd_svc.cli.main import main

main()
