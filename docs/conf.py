"""Sphinx's settings for the manual."""

from envpool_svc import __version__ as release

project = "envpool-svc"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_title = f"{project} {release}"
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
smartquotes_action = "D"  # Only dashes are replaced, since quoted arguments get pasted into code.
toc_object_entries_show_parents = "hide"
myst_heading_anchors = 3
default_role = "literal"  # Docstrings put code in single backticks.
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False  # Other libraries' docstrings are not all valid reStructuredText.
napoleon_use_ivar = True
