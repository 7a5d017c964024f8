website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - tutorial.ipynb
      - troubleshooting.ipynb
      - reference.ipynb
      - worker_count.ipynb
      - old_exports.ipynb
      - limits.ipynb
      - platforms.ipynb
      - benchmarks.ipynb
      - how_it_works.ipynb
      - life_of_an_epoch.ipynb
      - section: Source
        contents:
          - section: core
            href: source/core/index.ipynb
            contents:
              - section: memory
                href: source/core/memory/index.ipynb
                contents: "source/core/memory/*.ipynb"
              - auto: "source/core/*.ipynb"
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
          - section: jobs
            href: source/jobs/index.ipynb
            contents:
              - section: state
                href: source/jobs/state/index.ipynb
                contents: "source/jobs/state/*.ipynb"
              - auto: "source/jobs/*.ipynb"
          - section: batches
            href: source/batches/index.ipynb
            contents: "source/batches/*.ipynb"
          - section: workers
            href: source/workers/index.ipynb
            contents:
              - section: watching
                href: source/workers/watching/index.ipynb
                contents: "source/workers/watching/*.ipynb"
              - auto: "source/workers/*.ipynb"
          - section: loaders
            href: source/loaders/index.ipynb
            contents:
              - section: items
                href: source/loaders/items/index.ipynb
                contents: "source/loaders/items/*.ipynb"
              - section: views
                href: source/loaders/views/index.ipynb
                contents: "source/loaders/views/*.ipynb"
              - section: debugging
                href: source/loaders/debugging/index.ipynb
                contents: "source/loaders/debugging/*.ipynb"
              - section: loop
                href: source/loaders/loop/index.ipynb
                contents: "source/loaders/loop/*.ipynb"
              - section: count
                href: source/loaders/count/index.ipynb
                contents: "source/loaders/count/*.ipynb"
              - auto: "source/loaders/*.ipynb"
          - section: exports
            href: source/exports/index.ipynb
            contents: "source/exports/*.ipynb"
          - section: checks
            href: source/checks/index.ipynb
            contents:
              - section: scan
                href: source/checks/scan/index.ipynb
                contents: "source/checks/scan/*.ipynb"
              - section: profiler
                href: source/checks/profiler/index.ipynb
                contents: "source/checks/profiler/*.ipynb"
              - auto: "source/checks/*.ipynb"
          - source/callback.ipynb
          - source/patches.ipynb
          - source/demo.ipynb
