interactions:
- request:
    body: '{"model":"smol","messages":[{"role":"user","content":"Weather in Paris?"},{"role":"assistant","content":null,"tool_calls":[{"id":"call_0","type":"function","function":{"name":"weather","arguments":"{\"city\":\"Paris\"}"}}]},{"role":"tool","tool_call_id":"call_0","content":"Sunny"},{"role":"assistant","content":"It
      is sunny."},{"role":"user","content":"Weather in Rome?"},{"role":"assistant","content":null,"tool_calls":[{"id":"call_1","type":"function","function":{"name":"weather","arguments":"{\"city\":\"Rome\"}"}}]},{"role":"tool","tool_call_id":"call_1","content":"Sunny"},{"role":"assistant","content":"It
      is sunny."},{"role":"user","content":"Weather in Oslo?"}],"temperature":0,"max_tokens":40,"tools":[{"type":"function","function":{"name":"weather","description":"Get
      the weather.","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}}}],"tool_choice":"required"}'
    headers: {}
    method: POST
    uri: http://localhost:8080/v1/chat/completions
  response:
    body:
      string: '{"choices":[{"finish_reason":"tool_calls","index":0,"message":{"role":"assistant","content":"","tool_calls":[{"type":"function","function":{"name":"weather","arguments":"{\"city\":
        \"Oslo\"}"},"id":"v2TDATGB9xXlI6QUWGjbKsXFxrFYxFKj"}]}}],"created":1798883924,"model":"local","system_fingerprint":"b0-unknown","object":"chat.completion","usage":{"completion_tokens":30,"prompt_tokens":226,"total_tokens":256,"prompt_tokens_details":{"cached_tokens":225}},"id":"chatcmpl-T6vclz7aTQRr5ZBOzI2pV1YLLY9s0dyY","timings":{"cache_n":225,"prompt_n":1,"prompt_ms":8.03,"prompt_per_token_ms":8.03,"prompt_per_second":124.53300124533003,"predicted_n":30,"predicted_ms":223.665,"predicted_per_token_ms":7.712586206896551,"predicted_per_second":129.6581941743232}}'
    headers:
      access-control-allow-origin:
      - ''
      content-length:
      - '749'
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
    body: '{"model":"smol","messages":[{"role":"user","content":"Weather in Paris?"},{"role":"assistant","content":null,"tool_calls":[{"id":"call_0","type":"function","function":{"name":"weather","arguments":"{\"city\":\"Paris\"}"}}]},{"role":"tool","tool_call_id":"call_0","content":"Sunny"},{"role":"assistant","content":"It
      is sunny."},{"role":"user","content":"Weather in Rome?"},{"role":"assistant","content":null,"tool_calls":[{"id":"call_1","type":"function","function":{"name":"weather","arguments":"{\"city\":\"Rome\"}"}}]},{"role":"tool","tool_call_id":"call_1","content":"Sunny"},{"role":"assistant","content":"It
      is sunny."},{"role":"user","content":"Weather in Oslo?"}],"temperature":0,"max_tokens":40,"tools":[{"type":"function","function":{"name":"weather","description":"Get
      the weather.","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}}}],"tool_choice":"required","stream":true,"stream_options":{"include_usage":true}}'
    headers: {}
    method: POST
    uri: http://localhost:8080/v1/chat/completions
  response:
    body:
      string: 'data: {"choices":[{"finish_reason":null,"index":0,"delta":{"role":"assistant","content":null}}],"created":1798883924,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"id":"mWcphSAUJRgz71PtDk0K2D1KPTvpaBI6","type":"function","function":{"name":"weather","arguments":"{"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"\""}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"city"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"\":"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"
        \""}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"Os"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"lo"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"\""}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":null,"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"}"}}]}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[{"finish_reason":"tool_calls","index":0,"delta":{}}],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk"}


        data: {"choices":[],"created":1798883925,"id":"chatcmpl-btFQP0pEtT0wpdA4sEGv0LoeZsFLIH9c","model":"local","system_fingerprint":"b0-unknown","object":"chat.completion.chunk","usage":{"completion_tokens":30,"prompt_tokens":226,"total_tokens":256,"prompt_tokens_details":{"cached_tokens":225}},"timings":{"cache_n":225,"prompt_n":1,"prompt_ms":8.254,"prompt_per_token_ms":8.254,"prompt_per_second":121.153380179307,"predicted_n":30,"predicted_ms":234.17,"predicted_per_token_ms":8.074827586206895,"predicted_per_second":123.84165349959433}}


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
