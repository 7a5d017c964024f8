project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-expand: true
    code-overflow: wrap
    grid:
      body-width: 950px
    html-math-method: plain

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

filters: [readme.lua]

metadata-files: [nbdev.yml, sidebar.yml]
