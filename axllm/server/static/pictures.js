const MAX_SIDE = 1280; // pixels; the encoders see less, and every turn sends the chat's pictures again

// A picture file as the data URL of an upright JPEG. Drawing it also leaves behind where a photo was taken.
// `convert` has the server read what the browser cannot, such as a phone's HEIC.
export async function readPicture(file, convert) {
  const bitmap = await createImageBitmap(file)
    .catch(async () => createImageBitmap(await convert(file)))
    .catch((error) => {
      throw new Error(`${file.name}: ${error.message}`);
    });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // behind what is transparent
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", 0.9);
}
