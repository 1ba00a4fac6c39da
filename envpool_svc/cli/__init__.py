"""The `envpool-run` command. Nothing here is public.

Workers import parts of it, so importing this package loads nothing.
"""
