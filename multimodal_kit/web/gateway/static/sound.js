// Playing PCM as it arrives, and a voice call.

export class Player {
  context = new AudioContext();
  queue = [];

  // `onChange` is called when it starts to play, and when it has played all that it has.
  constructor(onChange) {
    this.onChange = onChange;
  }

  get isPlaying() {
    return this.queue.length > 0;
  }

  // `onPlayed` is told how many seconds of this chunk were left: 0, unless it is stopped.
  play({ data, sample_rate }, onPlayed = () => {}) {
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    const samples = Float32Array.from(new Int16Array(bytes.buffer), (sample) => sample / 32768);
    if (!samples.length) return;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: sample_rate });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    const start = Math.max(this.context.currentTime, this.queue.at(-1)?.end ?? 0);
    const chunk = { source, onPlayed, end: start + buffer.duration };
    if (this.queue.push(chunk) === 1) this.onChange();
    source.onended = () => {
      this.queue = this.queue.filter((other) => other !== chunk);
      onPlayed(0);
      if (!this.isPlaying) this.onChange();
    };
    source.connect(this.context.destination);
    source.start(start);
  }

  stop() {
    const [playing] = this.queue;
    playing?.onPlayed(Math.max(playing.end - this.context.currentTime, 0));
    for (const { source } of this.queue.splice(0)) {
      source.onended = null;
      source.stop();
    }
  }
}

// Resolves with {send, hangUp}, once the microphone is open. `getTicket` asks the gateway for one.
export async function call(player, getTicket, onEvent, onClose) {
  const { context } = player;
  await context.audioWorklet.addModule("static/microphone.js");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
  const release = () => microphone.getTracks().forEach((track) => track.stop());
  const ticket = await getTicket().catch((error) => {
    release();
    throw error;
  });
  const socket = new WebSocket(new URL("voice", location).href.replace(/^http/, "ws"));
  let hasHungUp = false;
  const transmit = (data) => socket.readyState === WebSocket.OPEN && socket.send(data);
  const send = (command) => transmit(JSON.stringify(command));
  const source = context.createMediaStreamSource(microphone);
  const recorder = new AudioWorkletNode(context, "microphone", { numberOfOutputs: 0 });
  recorder.port.onmessage = ({ data }) => transmit(data);
  socket.onopen = () => {
    send({ type: "start", ticket, sample_rate: context.sampleRate });
    source.connect(recorder);
  };
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    const { type, reply, end } = event;
    const report = (left) => send({ type: "played", reply, seconds: Math.max(end - left, 0) });
    if (type === "reply_audio") player.play(event, report);
    else if (type === "stop_playback") player.stop();
    else onEvent(event);
  };
  socket.onclose = ({ wasClean }) => {
    release();
    source.disconnect();
    player.stop();
    onClose(wasClean || hasHungUp);
  };
  const hangUp = () => {
    hasHungUp = true;
    player.stop();
    socket.close();
  };
  return { send, hangUp };
}
