site_name: lsqformula
site_description: Least squares from R-style formulas
theme: readthedocs
extra_css: [site.css]
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  links:
    anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # options arrive as **options
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            show_bases: false
            show_source: false
