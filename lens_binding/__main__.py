from lens_binding.cli import main

raise SystemExit(main())
