// Reading the server's msgpack replies, and the arrays in them.

const text = new TextDecoder("utf-8", { ignoreBOM: true });
const NUMBERS = {
  0xca: ["Float32", 4], 0xcb: ["Float64", 8],
  0xcc: ["Uint8", 1], 0xcd: ["Uint16", 2], 0xce: ["Uint32", 4], 0xcf: ["BigUint64", 8],
  0xd0: ["Int8", 1], 0xd1: ["Int16", 2], 0xd2: ["Int32", 4], 0xd3: ["BigInt64", 8],
};
const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float32: Float32Array, float64: Float64Array,
};

export function decode(buffer) {
  const view = new DataView(buffer);
  let at = 0;

  function number(tag) {
    const [type, size] = NUMBERS[tag];
    return Number(view[`get${type}`]((at += size) - size));
  }
  const length = (widthIndex) => number(0xcc + widthIndex); // Of 1, 2 or 4 bytes.
  const binary = (size) => new Uint8Array(buffer.slice(at, (at += size)));
  const list = (size) => Array.from({ length: size }, value);
  // Without a prototype, a field may be called "constructor" or "__proto__".
  const map = (size) =>
    Object.setPrototypeOf(Object.fromEntries(Array.from({ length: size }, () => [value(), value()])), null);

  function value() {
    const tag = view.getUint8(at++);
    if (tag < 0x80) return tag;
    if (tag < 0x90) return map(tag - 0x80);
    if (tag < 0xa0) return list(tag - 0x90);
    if (tag < 0xc0) return text.decode(binary(tag - 0xa0));
    if (tag >= 0xe0) return tag - 0x100;
    if (tag in NUMBERS) return number(tag);
    if (tag === 0xc0) return null;
    if (tag === 0xc2 || tag === 0xc3) return tag === 0xc3;
    if (tag >= 0xc4 && tag <= 0xc6) return binary(length(tag - 0xc4));
    if (tag >= 0xd9 && tag <= 0xdb) return text.decode(binary(length(tag - 0xd9)));
    if (tag === 0xdc || tag === 0xdd) return list(length(tag - 0xdb));
    if (tag === 0xde || tag === 0xdf) return map(length(tag - 0xdd));
    throw new Error(`the reply holds the unknown msgpack tag ${tag}`);
  }
  return value();
}

/** The elements of a `{dtype, shape, data}`, flat. */
export function elements({ dtype, data }) {
  if (dtype === "float16") return Float32Array.from(new Uint16Array(data.buffer), fromHalf);
  return new ARRAYS[dtype](data.buffer);
}

export const numbers = (array) => Array.from(elements(array), Number);

function fromHalf(bits) {
  const sign = bits >> 15 ? -1 : 1, exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 1 + fraction : 2 * fraction) * 2 ** (exponent - 15);
}
