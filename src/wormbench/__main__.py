from wormbench.cli import main

main()
