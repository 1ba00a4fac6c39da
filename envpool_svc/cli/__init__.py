"""The `envpool-run` command. Workers import parts of it, so importing this loads nothing."""
