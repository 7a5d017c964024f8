website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - troubleshooting.ipynb
      - tutorial.ipynb
      - reference.ipynb
      - how_it_works.ipynb
      - limits.ipynb
      - platforms.ipynb
      - benchmarks.ipynb
      - section: Source
        contents: "[0-9]*.ipynb"
