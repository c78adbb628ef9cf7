// One field of one row, as text or as pictures.

import { html } from "./dom.js";
import { counted, whole } from "./format.js";
import { elements } from "./msgpack.js";

const MOST_ELEMENTS = 24, MOST_CHARACTERS = 2000, MOST_PICTURES = 8;
const LEAST_SIDE = 16, MOST_SIDE = 4096;

/** The only row of a column: a string, bytes, or `{dtype, shape, data}`. */
export const onlyRow = (column) => (Array.isArray(column) ? column[0] : { ...column, shape: column.shape.slice(1) });

export function asText(value) {
  if (typeof value === "string") {
    const cut = value.length > MOST_CHARACTERS;
    return cut ? `${value.slice(0, MOST_CHARACTERS)}… (${whole(value.length)} characters)` : value;
  }
  if (value instanceof Uint8Array) return listed(value, (byte) => byte.toString(16).padStart(2, "0"), " ", "byte");
  if (planesOf(value)) return `picture, values from ${range(elements(value)).map(rounded).join(" to ")}`;
  const spell = value.dtype === "bool" ? Boolean : value.dtype.startsWith("float") ? rounded : String;
  const text = listed(elements(value), spell, ", ", "value");
  return value.shape.length ? `[${text}]` : text;
}

/** Canvases, or none if the value does not look like a picture. Types other than uint8 are stretched to their range. */
export function asPictures(value) {
  const planes = planesOf(value);
  if (!planes) return [];
  const { count, height, width, step, pixel, channel } = planes, data = elements(value);
  const [low, high] = value.dtype === "uint8" ? [0, 255] : range(data), scale = 255 / (high - low || 1);
  return Array.from({ length: Math.min(count, MOST_PICTURES) }, (_, index) => {
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let at = 0; at < width * height; at++) {
      for (let colour = 0; colour < 3; colour++) {
        image.data[4 * at + colour] = (Number(data[index * step + at * pixel + colour * channel]) - low) * scale;
      }
    }
    const canvas = html("canvas", { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  });
}

/** The pictures in an array, with the strides from one picture, pixel and colour to the next. Three channels are RGB. */
function planesOf({ shape }) {
  if (!shape || shape.includes(0)) return null;
  const fits = (sides) => sides.length === 2 && sides.every((side) => side >= LEAST_SIDE && side <= MOST_SIDE);
  const product = (sizes) => sizes.reduce((all, size) => all * size, 1);
  if (fits(shape.slice(-2))) {
    const [height, width] = shape.slice(-2), area = height * width, count = product(shape.slice(0, -2));
    if (shape.at(-3) === 3) return { count: count / 3, height, width, step: 3 * area, pixel: 1, channel: area };
    return { count, height, width, step: area, pixel: 1, channel: 0 };
  }
  if (!fits(shape.slice(-3, -1))) return null;
  const [height, width, depth] = shape.slice(-3), count = product(shape.slice(0, -3));
  if (depth !== 3 && count === 1) return { count: depth, height, width, step: 1, pixel: depth, channel: 0 };
  return { count, height, width, step: height * width * depth, pixel: depth, channel: depth >= 3 ? 1 : 0 };
}

function listed(data, spell, separator, noun) {
  const text = Array.from(data.subarray(0, MOST_ELEMENTS), (element) => spell(element)).join(separator);
  return data.length > MOST_ELEMENTS ? `${text}${separator}… ${counted(data.length, noun)}` : text;
}

const rounded = (value) => (Number.isInteger(value) ? value : Number(value.toPrecision(5)));

function range(data) {
  let low = Infinity, high = -Infinity;
  for (const element of data) {
    const value = Number(element);
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high] : [NaN, NaN];
}
