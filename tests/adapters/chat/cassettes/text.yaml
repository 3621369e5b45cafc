interactions:
- request:
    body: '{"model":"smol","messages":[{"role":"user","content":"What is the capital
      of France?"}],"temperature":0,"max_tokens":40}'
    headers: {}
    method: POST
    uri: http://localhost:8080/v1/chat/completions
  response:
    body:
      string: '{"choices":[{"finish_reason":"length","index":0,"message":{"role":"assistant","content":"The
        capital of France is Paris. Paris is a city located in the northern part of
        the country, known for its historical landmarks, cultural institutions, and
        cultural attractions. It is the largest city in France"}}],"created":1798883924,"model":"local","system_fingerprint":"b0-unknown","object":"chat.completion","usage":{"completion_tokens":40,"prompt_tokens":16,"total_tokens":56,"prompt_tokens_details":{"cached_tokens":1}},"id":"chatcmpl-An7GCb2sXvCgLvVOd0Qo4GkfC36gCHfD","timings":{"cache_n":1,"prompt_n":15,"prompt_ms":48.678,"prompt_per_token_ms":3.2451999999999996,"prompt_per_second":308.14741772463947,"predicted_n":40,"predicted_ms":238.421,"predicted_per_token_ms":6.113358974358974,"predicted_per_second":163.5761950499327}}'
    headers:
      access-control-allow-origin:
      - ''
      content-length:
      - '826'
      content-type:
      - application/json; charset=utf-8
      keep-alive:
      - timeout=5, max=100
      server:
      - llama.cpp
    http_version: HTTP/1.1
    status:
      code: 200
      message: OK
- request:
    body: '{"model":"smol","messages":[{"role":"user","content":"What is the capital
      of France?"}],"temperature":0,"max_tokens":40,"stream":true,"stream_options":{"include_usage":true}}'
    headers: {}
    method: POST
    uri: http://localhost:8080/v1/chat/completions
  response:
    body:
      string: 'data: {"choices":[{"finish_reason":null,"index":0,"delta":{"role":"assistant","content":null}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":"The"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" capital"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" of"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" France"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" is"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" Paris"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":"."}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" Paris"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" is"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" a"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" city"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" located"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" in"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" the"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" northern"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" part"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" of"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" the"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" country"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":","}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" known"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" for"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" its"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" historical"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" landmarks"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":","}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" cultural"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" institutions"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":","}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" and"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" cultural"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" attractions"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":"."}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" It"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" is"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" the"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" largest"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" city"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" in"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" France"}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":"length","index":0,"delta":{}}],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[],"created":1798883924,"id":"chatcmpl-XvwTAGiFiNAL32vKVHqyWRtQDUveFpzQ","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk","usage":{"completion_tokens":40,"prompt_tokens":16,"total_tokens":56,"prompt_tokens_details":{"cached_tokens":15}},"timings":{"cache_n":15,"prompt_n":1,"prompt_ms":6.515,"prompt_per_token_ms":6.515,"prompt_per_second":153.49194167306217,"predicted_n":40,"predicted_ms":239.814,"predicted_per_token_ms":6.149076923076923,"predicted_per_second":162.62603517726237}}


        data: [DONE]


        '
    headers:
      access-control-allow-origin:
      - ''
      content-type:
      - text/event-stream
      keep-alive:
      - timeout=5, max=100
      server:
      - llama.cpp
      transfer-encoding:
      - chunked
      x-accel-buffering:
      - 'no'
    http_version: HTTP/1.1
    status:
      code: 200
      message: OK
version: 1
