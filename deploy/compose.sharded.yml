# Four shards on one machine, on ports 8470 to 8473. See docs/scaling.md.

x-shard: &shard
  build: {context: .., target: server}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Each shard gives three quarters of this to its buffers.
  mem_limit: ${REPLAYBANK_SHARD_MEMORY:-4g}
  environment:
    REPLAYBANK_TOKEN: ${REPLAYBANK_TOKEN:?set it to a long random string}

services:
  shard-0:
    <<: *shard
    ports: ["${REPLAYBANK_PUBLISH_HOST:-127.0.0.1}:8470:8470"]
    volumes: ["shard-0:/data"]
  shard-1:
    <<: *shard
    ports: ["${REPLAYBANK_PUBLISH_HOST:-127.0.0.1}:8471:8470"]
    volumes: ["shard-1:/data"]
  shard-2:
    <<: *shard
    ports: ["${REPLAYBANK_PUBLISH_HOST:-127.0.0.1}:8472:8470"]
    volumes: ["shard-2:/data"]
  shard-3:
    <<: *shard
    ports: ["${REPLAYBANK_PUBLISH_HOST:-127.0.0.1}:8473:8470"]
    volumes: ["shard-3:/data"]

volumes:
  shard-0:
  shard-1:
  shard-2:
  shard-3:
