description: The tiny GRPO run, scored by a judge that you serve on this machine
defaults: [tiny-grpo]
rewards:
  - function: judge
    options:
      base_url: http://127.0.0.1:8000/v1
      model: judge
      rubric: Give 10 to an answer that names the colour of the shape in the picture, and 0 to any other.
      group: true
