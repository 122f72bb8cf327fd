from moequant.cli import main

main()
