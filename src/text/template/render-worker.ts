import { workerData } from "piscina";
import { compileTemplate } from "./jinja.js";

export default compileTemplate(workerData);
