// An audio worklet that passes the microphone on as 16-bit PCM.

class Microphone extends AudioWorkletProcessor {
  samples = [];

  process([[channel]]) {
    for (const sample of channel ?? []) this.samples.push(Math.max(-1, Math.min(1, sample)) * 32767);
    if (this.samples.length >= 2048) this.port.postMessage(Int16Array.from(this.samples.splice(0)));
    return true;
  }
}

registerProcessor("microphone", Microphone);
