# The server, and under the profile "example" a CartPole learner and its actors. See docs/deployment.md.

x-token: &token ${REPLAYBANK_TOKEN:?set it to a long random string, in the environment or in .env}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-example: &example
  <<: *confined
  profiles: [example]
  build: {context: ., target: example}
  environment:
    REPLAYBANK_URL: http://server:8470
    REPLAYBANK_TOKEN: *token
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    <<: *confined
    build: {context: ., target: server}
    restart: unless-stopped
    environment:
      REPLAYBANK_TOKEN: *token
      REPLAYBANK_DATA_DIR: /data
      REPLAYBANK_MAX_MEMORY: ${REPLAYBANK_MAX_MEMORY:-}
      REPLAYBANK_MAX_BODY: ${REPLAYBANK_MAX_BODY:-}
    ports: ["${REPLAYBANK_PUBLISH:-127.0.0.1:8470}:8470"]
    volumes: ["data:/data"]

  learner:
    <<: *example
    command: [learner]

  actor:
    <<: *example
    command: [actor]
    deploy: {replicas: 2}

volumes:
  data:
