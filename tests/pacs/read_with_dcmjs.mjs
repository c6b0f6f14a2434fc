// node read_with_dcmjs.mjs FILE: what the library under OHIF makes of a measurement report, as JSON on the last line.

import { readFileSync } from "node:fs";
import dcmjs from "dcmjs";

const file = dcmjs.data.DicomMessage.readFile(new Uint8Array(readFileSync(process.argv[2])).buffer);
const report = dcmjs.data.DicomMetaDictionary.naturalizeDataset(file.dict);
const under = (item) => [...(item.ContentSequence ?? [])];
const named = (item, meaning) => under(item).find((each) => each.ConceptNameCodeSequence.CodeMeaning === meaning);

const { Length, MeasurementReport } = dcmjs.adapters.Cornerstone;
const getToolClass = (group) => named(group, "Width") && Length;
const lengths = MeasurementReport.generateToolState(report, { getToolClass }).Length;
const numbers = under(named(report, "Imaging Measurements"))
  .flatMap(under)
  .filter((item) => item.ValueType === "NUM");
const library = under(named(named(report, "Image Library"), "Image Library Group"));
console.log(
  JSON.stringify({
    lengths: lengths.map(({ length, sopInstanceUid, handles }) => [+length, sopInstanceUid, handles.start.y, handles.end.y]),
    origins: numbers.map((item) => under(item)[0].RelationshipType),
    library: library.map((item) => item.ReferencedSOPSequence.ReferencedSOPInstanceUID),
  }),
);
