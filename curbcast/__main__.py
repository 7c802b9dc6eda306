from curbcast.cli import main

raise SystemExit(main())
