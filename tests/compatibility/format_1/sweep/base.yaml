defaults: [debug]
total_steps: 128
