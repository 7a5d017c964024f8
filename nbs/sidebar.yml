website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - troubleshooting.ipynb
      - tutorial.ipynb
      - reference.ipynb
      - worker_count.ipynb
      - frameworks.ipynb
      - how_it_works.ipynb
      - life_of_an_epoch.ipynb
      - limits.ipynb
      - platforms.ipynb
      - benchmarks.ipynb
      - section: Source
        contents:
          - section: core
            href: source/core/index.ipynb
            contents: "source/core/*.ipynb"
          - source/report.ipynb
          - source/shadows.ipynb
          - source/tensors.ipynb
          - source/lazy.ipynb
          - section: culprits
            href: source/culprits/index.ipynb
            contents: "source/culprits/*.ipynb"
          - section: pickling
            href: source/pickling/index.ipynb
            contents: "source/pickling/*.ipynb"
          - source/closures.ipynb
          - section: parent_state
            href: source/parent_state/index.ipynb
            contents: "source/parent_state/*.ipynb"
          - section: transport
            href: source/transport/index.ipynb
            contents: "source/transport/*.ipynb"
          - section: workers
            href: source/workers/index.ipynb
            contents: "source/workers/*.ipynb"
          - section: loaders
            href: source/loaders/index.ipynb
            contents: "source/loaders/*.ipynb"
          - section: exports
            href: source/exports/index.ipynb
            contents: "source/exports/*.ipynb"
          - section: checks
            href: source/checks/index.ipynb
            contents: "source/checks/*.ipynb"
          - source/callback.ipynb
          - source/patches.ipynb
          - source/demo.ipynb
