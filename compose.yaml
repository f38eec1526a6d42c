# See docs/docker.md. Paths in commands are relative to this folder, which is mounted at /work.
services:
  train:
    build: .
    image: frcnn
    pull_policy: build
    user: ${FRCNN_USER:-1000:1000}
    command: [frcnn, train]
    volumes:
      - .:/work
      - cache:/cache
    shm_size: 8gb # loader workers hand over their batches through it
    stop_grace_period: 1m # time to finish the step and save
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  tensorboard:
    image: frcnn
    pull_policy: never
    user: ${FRCNN_USER:-1000:1000}
    command: [tensorboard, --logdir, runs, --host, 0.0.0.0]
    volumes:
      - .:/work:ro
    ports:
      - 127.0.0.1:6006:6006 # TensorBoard has no password

volumes:
  cache:
