interactions:
- request:
    body: '{"model":"smol","messages":[{"role":"user","content":"What is the capital
      of Peru?"}],"temperature":0,"max_tokens":40,"response_format":{"type":"json_schema","json_schema":{"name":"answer","schema":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}}}}'
    headers: {}
    method: POST
    uri: http://localhost:8080/v1/chat/completions
  response:
    body:
      string: '{"choices":[{"finish_reason":"stop","index":0,"message":{"role":"assistant","content":"{\n  \"city\":
        \"Puna\"\n}"}}],"created":1798883925,"model":"local","system_fingerprint":"b0-unknown","object":"chat.completion","usage":{"completion_tokens":25,"prompt_tokens":16,"total_tokens":41,"prompt_tokens_details":{"cached_tokens":1}},"id":"chatcmpl-XGIDhZXYqSN2EMIfPATGGhw8sIbeImct","timings":{"cache_n":1,"prompt_n":15,"prompt_ms":55.469,"prompt_per_token_ms":3.6979333333333333,"prompt_per_second":270.42131641096825,"predicted_n":25,"predicted_ms":217.286,"predicted_per_token_ms":9.053583333333334,"predicted_per_second":110.45350367718123}}'
    headers:
      access-control-allow-origin:
      - ''
      content-length:
      - '641'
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
version: 1
