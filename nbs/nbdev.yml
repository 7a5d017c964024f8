project:
  output-dir: _docs

website:
  title: "fastai_mpfix"
  site-url: "/"
  description: "DataLoader workers that give what num_workers=0 gives, under every start method"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
