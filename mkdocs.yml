# `make docs` builds the manual into build/site; `.venv/bin/mkdocs serve` shows it as you write.
site_name: elasticrl
site_dir: build/site
use_directory_urls: false  # so that the site can be read from the disk
# It takes the home page and the navigation from README.md.
hooks: [tools/site_hooks.py]
watch: [README.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
extra_javascript: [https://cdn.jsdelivr.net/npm/mermaid@11/dist/mermaid.min.js]

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's
  - pymdownx.highlight:
      use_pygments: false  # the theme highlights
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_div_format
