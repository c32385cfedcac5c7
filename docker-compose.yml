# A server and four clients that train on the Fashion-MNIST sample, over TLS.
#
#   docker compose up                               start, or resume
#   docker compose logs server | grep dashboard:    the dashboard's URL, with its token
#   docker compose up -d --scale client=8           more clients, up to DEVICES
#   docker compose down --volumes                   delete the run
#
# docs/deployment.md has the rest.
name: trisafed

x-common: &common
  build: .
  init: true # or a stop that comes while Python is starting would be ignored
  cap_drop: [ALL]
  environment:
    OMP_NUM_THREADS: "1" # torch would start a thread for each core in every container
    no_grpc_proxy: server # Docker hands its own proxy to every container

services:
  server:
    <<: *common
    # With --keep-serving, `up` after the last round still finds a healthy server.
    command: >-
      server --model cnn --eval-data sample --rounds ${ROUNDS:-1000} --keep-serving
      --listen 0.0.0.0:50051 --advertise server:50051 --state /state
      --set observe.dashboard=0.0.0.0:8050
    ports:
      - 127.0.0.1:8050:8050 # the dashboard has no TLS, so it stays on this machine
    volumes:
      - state:/state
    healthcheck:
      test: [CMD, trisafed, health, --state, /state]
      interval: 5s
      timeout: 15s
      start_period: 2m
    restart: unless-stopped

  # Runs once at each start. It hands clients their invite, so that they need not see /state.
  invite:
    <<: *common
    command: >-
      invite device --devices ${DEVICES:-16} --exist-ok --state /state --out /invites/device.invite
    volumes:
      - state:/state
      - invites:/invites
    network_mode: none
    depends_on:
      server:
        condition: service_healthy

  client:
    <<: *common
    # Each replica locks the first free identity in /devices, and its name selects its data.
    command: demo-device --devices ${DEVICES:-16} --invite /invites/device.invite --state /devices
    volumes:
      - invites:/invites:ro
      - devices:/devices
    deploy:
      replicas: 4
    depends_on:
      invite:
        condition: service_completed_successfully
    # Not after exit 0, which ends the run, and not for ever, since a refusal is final.
    restart: on-failure:5

volumes:
  state:
  invites:
  devices:
